"""Creates the LangChain client for a model, given the model's name."""

import os
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from deepagents.profiles.provider.provider_profiles import apply_provider_profile
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.agent import AgentSettings
from sandyard.sandboxes.settings.sources import read_variable

_RETRIES = 6  # The clients do their own backoff, and respect Retry-After.
_LONGEST_SILENCE = 600
_KEY_VARIABLES = {
    "azure_openai": "AZURE_OPENAI_API_KEY",
    "google_genai": "GOOGLE_API_KEY",
    "mistralai": "MISTRAL_API_KEY",
    **{
        provider: f"{provider.upper()}_API_KEY"
        for provider in ("anthropic", "deepseek", "fireworks", "groq", "openai", "openrouter", "together", "xai")
    },
}


def load_model(model: str | BaseChatModel | None, settings: AgentSettings) -> BaseChatModel:
    """Return the client for `model`, or for the configured model if `model` is None.

    This function sends no request. It raises `ConfigError` if the API key or the provider's package is missing.
    """
    client = model if isinstance(model, BaseChatModel) else _named(model or settings.model, settings)
    if not (window := settings.context_window):
        return client
    changes: dict[str, Any] = {"profile": {**(client.profile or {}), "max_input_tokens": window}}
    if not settings.max_tokens and (getattr(client, "max_tokens", None) or 0) > window // 2:
        # Anthropic's client defaults to the model's longest reply, which could leave no room for a request.
        changes["max_tokens"] = window // 4
    return client.model_copy(update=changes)


def _named(name: str | None, settings: AgentSettings) -> BaseChatModel:
    if not name:
        raise ConfigError('agent.model: none is set. Put model = "provider:name" under [agent] in sandyard.toml')
    if settings.base_url:
        return _at_endpoint(name, settings.base_url, settings)
    provider, _, bare_name = name.partition(":")
    if not bare_name:
        raise ConfigError(f'agent.model: write {name!r} as "provider:name", or set base_url to its endpoint')
    # api_key_env names the key of the configured model, which must not be sent to a different provider.
    is_configured_provider = (settings.model or name).startswith(f"{provider}:")
    variable = (is_configured_provider and settings.api_key_env) or _KEY_VARIABLES.get(provider)
    options: dict[str, Any] = {"api_key": _require_key(variable, name), "max_retries": _RETRIES} if variable else {}
    options |= settings.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
    if provider in ("openai", "azure_openai"):
        options |= _stream_options(settings)
    if base_url := read_variable(f"{provider.upper()}_BASE_URL").strip():
        _check_url(f"{provider.upper()}_BASE_URL", base_url)
        options["base_url"] = base_url
        if provider == "openai":
            # deepagents defaults to the Responses API, which few OpenAI-compatible servers support.
            options["use_responses_api"], options["stream_usage"] = False, True
    try:
        client: BaseChatModel = init_chat_model(
            bare_name, model_provider=provider, **apply_provider_profile(name, options)
        )
    except (ImportError, ValueError) as error:
        raise ConfigError(f"agent.model: cannot load {name!r}. {error}") from error
    return client


def _at_endpoint(name: str, base_url: str, settings: AgentSettings) -> BaseChatModel:
    _check_url("agent.base_url", base_url)
    variable = settings.api_key_env
    client: BaseChatModel = init_chat_model(
        name.removeprefix("openai:"),
        model_provider="openai",
        base_url=base_url,
        # Without an explicit key, the client would send OPENAI_API_KEY to this endpoint, which may not be OpenAI's.
        api_key=_require_key(variable, name) if variable else "none",
        max_retries=_RETRIES,
        use_responses_api=False,
        temperature=settings.temperature,
        # The client would rename its own `max_tokens` to `max_completion_tokens`, which some servers ignore.
        extra_body={"max_tokens": settings.max_tokens} if settings.max_tokens else None,
        stream_usage=True,
        **_stream_options(settings),
    )
    return client


def _stream_options(settings: AgentSettings) -> dict[str, Any]:
    """Lengthen the OpenAI client's wait for a streamed token. A model on a CPU can need more than its two minutes."""
    if settings.timeout:
        return {"stream_chunk_timeout": None}
    return {} if "LANGCHAIN_OPENAI_STREAM_CHUNK_TIMEOUT_S" in os.environ else {"stream_chunk_timeout": _LONGEST_SILENCE}


def _check_url(setting: str, url: str) -> None:
    with suppress(ValueError):  # raised for an invalid host or port
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return
    raise ConfigError(
        f'{setting}: must start with http:// or https:// and a valid host and port, as in "https://example.com:8080/v1"'
    )


def _require_key(variable: str, model: str) -> str:
    if not (key := read_variable(variable).strip()):
        raise ConfigError(f"agent.model: {model} needs a key. Set {variable} in the environment or in .env")
    if not (key.isascii() and key.isprintable()):  # Check here, because the client's error would show the key.
        raise ConfigError(f"agent.model: {variable} holds a line break or a character outside ASCII. Set it again")
    return key

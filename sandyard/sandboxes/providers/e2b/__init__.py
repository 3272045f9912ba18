"""Sandboxes as E2B's micro-VMs. Only `account` imports the SDK."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field, SecretStr

from sandyard.sandboxes.providers.base import Enforcement
from sandyard.sandboxes.providers.cloud.provider import CloudProvider


class E2BProvider(CloudProvider):
    name = "e2b"
    key_variables: ClassVar[Mapping[str, str]] = {"E2B_API_KEY": "api_key"}
    account_class = "sandyard.sandboxes.providers.e2b.account:E2BAccount"
    limits_advice = "Set limits.cpus to a whole number. Where it is not set, a template keeps its own."

    class Options(CloudProvider.Options):
        api_key: SecretStr | None = None
        template: Annotated[str, Field(min_length=1)] | None = None
        """Used in place of `image`. Without it, a template is built from `image`, once for each size."""

    async def enforcement(self) -> Enforcement:
        limits, enforcement = self.config.limits, dict(await super().enforcement())
        left_to_template = {"cpus", "memory"} - limits.model_fields_set if self.options.template else set()
        if "cpus" in left_to_template or not limits.cpus.is_integer():
            enforcement["cpus"] = "none"
        if "memory" in left_to_template:
            enforcement["memory"] = "watched"
        return enforcement

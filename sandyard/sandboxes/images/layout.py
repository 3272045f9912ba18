"""Reads the description of the one image in an OCI folder that skopeo or buildah wrote."""

import os
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from sandyard.sandboxes.errors import PermanentError, printable

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_LARGEST_DOCUMENT = 4 << 20

Model = TypeVar("Model", bound=BaseModel)


class Blob(BaseModel):
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    media_type: str = Field("", alias="mediaType")

    @property
    def path(self) -> str:
        return f"blobs/{self.digest.replace(':', '/')}"


class _Index(BaseModel):
    manifests: list[Blob] = Field(min_length=1, max_length=1)


class _Manifest(BaseModel):
    config: Blob
    layers: list[Blob] = Field(max_length=500)


class _Defaults(BaseModel):
    env: list[Annotated[str, Field(pattern=r"^[^\x00]*$")]] | None = Field(None, alias="Env")
    user: str | None = Field(None, alias="User", pattern=r"^[^\x00]*$")
    working_dir: str | None = Field(default=None, alias="WorkingDir")
    entrypoint: list[str] | None = Field(default=None, alias="Entrypoint")
    cmd: list[str] | None = Field(default=None, alias="Cmd")


class _Configuration(BaseModel):
    architecture: str = ""
    os: str = ""
    config: _Defaults | None = None


class Layout:
    """An image in an OCI folder. The constructor reads files, and raises `PermanentError` if they are not valid."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        (blob,) = self._read(_Index, "index.json").manifests
        manifest = self._read(_Manifest, blob.path)
        self._configuration = self._read(_Configuration, manifest.config.path)
        defaults = self._configuration.config or _Defaults(Env=None, User=None)
        self.digest = blob.digest
        """The digest of the manifest, which covers the layers and the configuration."""
        self.layers = manifest.layers
        self.config = defaults.model_dump(by_alias=True)
        self.user = defaults.user or ""
        self.env = {key: value for key, _, value in (entry.partition("=") for entry in defaults.env or ()) if key}

    def require_native(self) -> None:
        """Raise `PermanentError` if the image's programs cannot run on this machine."""
        ours = f"linux/{_ARCHITECTURES[os.uname().machine]}"
        system, architecture = self._configuration.os, self._configuration.architecture
        theirs = f"{system or 'linux'}/{_ARCHITECTURES.get(architecture, architecture)}"
        if architecture and theirs != ours:
            raise PermanentError(
                f"The image {self.name} is for {printable(theirs):.80}, but this machine's architecture is {ours}. "
                f"Use an image that was built for {ours}"
            )

    def _read(self, model: type[Model], path: str) -> Model:
        try:
            with (self.folder / path).open("rb") as file:
                return model.model_validate_json(file.read(_LARGEST_DOCUMENT))
        except OSError as error:
            reason = f"{path}: {error.strerror}"
        except ValidationError as error:
            problem = error.errors()[0]
            reason = ": ".join([path, *map(str, problem["loc"]), problem["msg"]])
        raise PermanentError(f"{self.name} is not a valid image ({printable(reason):.300}). Build or export it again")

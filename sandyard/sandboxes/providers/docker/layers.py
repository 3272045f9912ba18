"""Keeps a snapshot's layer in Docker's store, as an image that is committed from the container that unpacked it."""

from contextlib import closing

from sandyard.sandboxes.cache import entries
from sandyard.sandboxes.providers.docker import builder, container
from sandyard.sandboxes.providers.docker.engine import Engine


def image_of(id: str) -> str:
    """Return the name of a layer's image. It is named like a built image, and so is removed in the same way."""
    return f"{builder.REPOSITORY}:{builder.tag_of(entries.folder(id))}"


def commit(engine: Engine, name: str, id: str) -> None:
    """Save the files of the container `name` as the image of the layer `id`."""
    repository, _, tag = image_of(id).rpartition(":")
    # Containers inherit their image's labels, and a sweep would remove one that had the owner of this one.
    labels = dict.fromkeys((container.ID_LABEL, container.OWNER_LABEL), "")
    with engine.translated("save a layer"), closing(engine.new_client()) as api:
        api.timeout = None  # The daemon answers only when it has copied every file.
        api.commit(name, repository, tag, pause=False, conf={"Labels": labels})

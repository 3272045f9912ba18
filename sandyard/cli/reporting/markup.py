"""Builds HTML and SVG elements in which every string is text, and never markup."""

from xml.etree.ElementTree import Element

from sandyard.cli.tables import visible


def element(tag: str, /, *children: Element | str, **attributes: str | float) -> Element:
    """Return an element. In an attribute's name, a final `_` is dropped and any other becomes `-`."""
    node = Element(tag)
    for name, value in attributes.items():
        node.set(name.removesuffix("_").replace("_", "-"), value if isinstance(value, str) else f"{value:.5g}")
    for child in children:
        if not isinstance(child, str):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + visible(child, keep="\t\n")
        else:
            node.text = (node.text or "") + visible(child, keep="\t\n")
    return node

"""Builds HTML and SVG elements in which every string is text, and never markup."""

from xml.etree.ElementTree import Element


def element(tag: str, /, *children: Element | str, **attributes: str | float) -> Element:
    """Return an element. In an attribute's name, a final `_` is dropped and any other becomes `-`."""
    node = Element(tag)
    for name, value in attributes.items():
        node.set(name.removesuffix("_").replace("_", "-"), value if isinstance(value, str) else f"{value:.5g}")
    for child in children:
        if not isinstance(child, str):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + _visible(child)
        else:
            node.text = (node.text or "") + _visible(child)
    return node


def _visible(text: str) -> str:
    """Write invisible characters as escapes, so that they cannot hide or reorder text, or fail to encode."""
    return "".join(each if each.isprintable() or each in "\t\n" else ascii(each)[1:-1] for each in text)

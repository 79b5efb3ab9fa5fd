"""Equations on one line, as in `E=mc^2` and `(a+b)/2`: from Word's OMML, and from MathML."""

import re
from collections import defaultdict
from collections.abc import Sequence

from gptlab.data.readers.libraries import Element, local_name

# How each element is written. A part that is more than one number or letter is put in brackets.
_OMML = {
    "f": "{num}/{den}",
    "sSup": "{e}^{sup}",
    "sSub": "{e}_{sub}",
    "sSubSup": "{e}_{sub}^{sup}",
    "sPre": "_{sub}^{sup}{e}",
    "limLow": "{e}_{lim}",
    "limUpp": "{e}^{lim}",
}
_MATHML = {
    "mfrac": "{0}/{1}",
    **dict.fromkeys(("msup", "mover"), "{0}^{1}"),
    **dict.fromkeys(("msub", "munder"), "{0}_{1}"),
    **dict.fromkeys(("msubsup", "munderover"), "{0}_{1}^{2}"),
    "mroot": "{0}^(1/{1})",
}
_ONE_TERM = re.compile(r".|[\d.]+|\([^()]*\)|lim|log|ln|sin|cos|tan|max|min")


def omml_text(element: Element) -> str:
    name = local_name(element)
    if name == "t":
        return element.text or ""
    if name.endswith("Pr") or name in ("del", "moveFrom"):
        return ""
    children = [(local_name(child), omml_text(child)) for child in element]
    parts = defaultdict(str, children)
    terms = defaultdict(str, {part: _term(text) for part, text in children})
    arguments = [text for part, text in children if part in ("e", "mr", "oMath")]

    def setting(key: str, default: str) -> str:
        found = element.find(f"{{*}}{name}Pr/{{*}}{key}")
        return default if found is None else next(iter(found.attrib.values()), "")

    if name == "f" and setting("type", "bar") == "noBar":
        return f"{terms['num']} choose {terms['den']}"
    if name in _OMML:
        return _OMML[name].format_map(terms)
    if name == "rad":
        return f"{terms['e']}^(1/{terms['deg']})" if parts["deg"] else f"√{terms['e']}"
    if name == "nary":
        limits = "".join(f"{sign}{terms[part]}" for sign, part in (("_", "sub"), ("^", "sup")) if parts[part])
        return f"{setting('chr', '∫')}{limits} {parts['e']}"
    if name == "d":
        return setting("begChr", "(") + setting("sepChr", "|").join(arguments) + setting("endChr", ")")
    if name in ("acc", "bar"):
        return terms["e"] + setting("chr", "\u0302" if name == "acc" else "\u0305")
    if name == "func":
        return f"{parts['fName']} {parts['e']}"
    if name in ("m", "mr", "eqArr", "oMathPara"):
        return (", " if name == "mr" else "; ").join(arguments)
    return "".join(text for _, text in children)


def mathml_text(name: str, parts: Sequence[str]) -> str:
    """The text of one element, given the texts of its children."""
    if name in _MATHML and len(parts) == _MATHML[name].count("{"):
        return _MATHML[name].format(*map(_term, parts))
    if name == "msqrt":
        return f"√{_term(''.join(parts))}"
    if name == "mfenced":
        return f"({', '.join(parts)})"
    if name.startswith("annotation"):  # the same again, in another notation
        return ""
    return {"mtable": "; ", "mtr": ", "}.get(name, "").join(parts)


def _term(text: str) -> str:
    return text if not text or _ONE_TERM.fullmatch(text) else f"({text})"

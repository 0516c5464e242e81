"""A replay's results as JUnit XML, which CI services show as tests."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import attrs

from mitmcodex.replay.judging import Case

_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@attrs.define
class Suite:
    """The results for one capture."""

    name: str
    cases: list[Case] = attrs.field(factory=list)
    error: str = ""
    """Why it could not be replayed to its end."""

    @property
    def failures(self) -> int:
        return sum(bool(case.findings) for case in self.cases)


def report(suites: Sequence[Suite]) -> bytes:
    root = Element("testsuites", {"name": "mitmcodex replay", **_totals(suites)})
    for suite in suites:
        parent = SubElement(root, "testsuite", {"name": suite.name, **_totals([suite])})
        seen: Counter[str] = Counter()
        for case in suite.cases:
            seen[case.name] += 1  # CI services merge tests of one name
            name = case.name if seen[case.name] == 1 else f"{case.name} ({seen[case.name]})"
            test = SubElement(parent, "testcase", classname=suite.name, name=name, time=f"{case.seconds:.4f}")
            if case.findings:
                SubElement(test, "failure", message=case.findings[0]).text = "\n".join([*case.findings, case.diff])
        if suite.error:
            test = SubElement(parent, "testcase", classname=suite.name, name="the file")
            SubElement(test, "error", message=suite.error)
    return encode(root)


def encode(root: Element) -> bytes:
    """Return the document, with the characters that XML cannot hold spelled out."""
    indent(root)
    document = tostring(root, encoding="unicode", xml_declaration=True)
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], document).encode() + b"\n"


def _totals(suites: Sequence[Suite]) -> dict[str, str]:
    errors = sum(bool(suite.error) for suite in suites)
    return {
        "tests": str(sum(len(suite.cases) for suite in suites) + errors),
        "failures": str(sum(suite.failures for suite in suites)),
        "errors": str(errors),
        "time": f"{sum(case.seconds for suite in suites for case in suite.cases):.3f}",
    }

"""Patterns for the values of a schema's `format`. Any other format is an annotation.

Each follows its RFC, less what Pydantic or zod would refuse, such as a leap second or an address with no dot.
A `time` with no offset and ISO 8601's durations, such as PT1H0.5S, are allowed too: those libraries write them.
"""

_HEX = "[0-9a-fA-F]"
_YEAR = r"(\d{3}[1-9]|\d{2}[1-9]0|\d[1-9]00|[1-9]000)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,24})?"
ZONE = r"(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_SPAN = r"(\d{1,5}Y)?(\d{1,6}M)?(\d{1,8}D)?(T(?=\d)(\d{1,6}H)?(\d{1,7}M)?(\d{1,9}(\.\d{1,24})?S)?)?"

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"(({_GROUP}:){{0,{most - 1}}}{_GROUP})?" if most else ""


_IPV6 = "({})".format(
    "|".join(
        [
            f"({_GROUP}:){{7}}{_GROUP}",
            *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
            f"({_GROUP}:){{6}}{_IPV4}",
            *(f"{_groups(before)}::({_GROUP}:){{0,{5 - before}}}{_IPV4}" for before in range(6)),
        ]
    )
)
_PREFIX4, _PREFIX6 = r"(/(3[0-2]|[12]?\d))?", r"(/(12[0-8]|1[01]\d|[1-9]?\d))?"


def _multiples(step: int) -> str:
    return f"({'|'.join(map(str, range(0, 256, step)))})"


# A network's address has no bits set past its prefix.
_NETWORK4 = "|".join(
    [_IPV4]
    + [
        r"\.".join([_BYTE] * whole + [_multiples(256 >> bits)] + ["0"] * (3 - whole)) + f"/{8 * whole + bits}"
        for whole in range(4)
        for bits in range(bool(whole), 9)
    ]
)
_NETWORK6 = "|".join(
    [f"{_IPV6}(/128)?"]
    + [f"{_groups(bits // 16)}::/{bits}" for bits in range(128)]
    + [
        f"({_GROUP}:){{{bits // 16}}}({_HEX}{{0,{bits % 16 // 4}}}0{{{4 - bits % 16 // 4}}})::/{bits}"
        for bits in range(4, 112, 4)
        if bits % 16
    ]
)

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_RESERVED = "(?i:arpa|invalid|local|localhost|onion|test)"
_MAILBOX = r"([\w'+-]+\.)*[\w'+-]*[\w+-]"
_EMAIL = rf"(?![^@]{{65}}|.*[@.]\w\w--|.*\.{_RESERVED}(>|$)){_MAILBOX}@({_LABEL}\.)+[a-zA-Z]{{2,63}}"

_URL_CHARACTER = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_PORT = r"(:(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_HOST = rf"(([\w-]+\.)*[a-zA-Z][\w-]*\.?|{_IPV4}|\[{_IPV6}\])"
_USER = rf"(([\w.~!$&'()*+,;=:-]|%{_HEX}{{2}})*@)?"
_FRAGMENT = f"(#{_URL_CHARACTER}*)?"
_AFTER_SCHEME = f"//{_USER}{_HOST}{_PORT}([/?]{_URL_CHARACTER}*)?{_FRAGMENT}"
_NEEDS_HOST = "(?i:https?|wss?|ftp):"
_URI = rf"(?!(?i:file)://[^/]*[:@])[a-zA-Z][a-zA-Z0-9+.-]*:{_AFTER_SCHEME}"
_URI += rf"|(?!{_NEEDS_HOST})[a-zA-Z][a-zA-Z0-9+.-]*:(?!//[^/]|//$){_URL_CHARACTER}*{_FRAGMENT}"


def _base64(others: str) -> str:
    letter = f"[a-zA-Z0-9{others}]"
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_WHOLE = {
    "date": DATE,
    "time": f"{TIME}{ZONE}?",
    "date-time": f"{DATE}T{TIME}{ZONE}",
    "duration": rf"P(\d{{1,7}}W|(?=.){_SPAN})",
    "email": _EMAIL,
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "hostname": rf"(?!.{{254}}){_LABEL}(\.{_LABEL})*",
    "uri": _URI,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4 + _PREFIX4,
    "ipv6interface": _IPV6 + _PREFIX6,
    "ipvanyinterface": f"{_IPV4}{_PREFIX4}|{_IPV6}{_PREFIX6}",
    "ipv4network": _NETWORK4,
    "ipv6network": _NETWORK6,
    "ipvanynetwork": f"{_NETWORK4}|{_NETWORK6}",
    "base64": _base64("+/"),
    "fraction": r"[+-]?\d{1,24}(/[1-9]\d{0,23}|\.\d{1,24})?",
}
# Pydantic's HttpUrl differs from any other `uri` only by this `maxLength`. Its rarer WebsocketUrl shares it.
WEB_URL_LENGTH, WEB_URL = 2083, "^(?i:https?|wss?)://"
FORMATS = {name: f"^({pattern})$" for name, pattern in _WHOLE.items()}

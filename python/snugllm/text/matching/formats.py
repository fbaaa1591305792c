"""Patterns for the formats that pydantic and zod write. Each allows only valid values.

llguidance knows a few more. Any other format, such as `password`, says nothing of the text.
"""

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_SHORTENED = "|".join(
    ("" if before == 0 else f"{_GROUP}(?::{_GROUP}){{{before - 1}}}")
    + f"::(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?"
    for before in range(7)
)
_IPV6 = f"(?:{_GROUP}(?::{_GROUP}){{7}}|{_SHORTENED})"
_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_DOMAIN = rf"(?:{_LABEL}\.)+[a-zA-Z]{{2,63}}"
_EMAIL = rf"[a-zA-Z0-9_+'-]+(?:\.[a-zA-Z0-9_+'-]+)*@{_DOMAIN}"
_URL_TEXT = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_PORT = "(?::(?:6[0-4][0-9]{3}|[1-5][0-9]{4}|[1-9][0-9]{0,3}))?"
_PLACE = f"(?:{_DOMAIN}|localhost|{_IPV4}){_PORT}(?:[/?]{_URL_TEXT})?(?:#{_URL_TEXT})?"
_ANY_URL = f"[a-z][a-z0-9+.-]*://(?:[a-zA-Z0-9._~-]+(?::[a-zA-Z0-9._~-]*)?@)?{_PLACE}"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_COUNT = "[0-9]{1,5}"
_CLOCK = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"  # RFC 3339
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"
_PATH = r"[^\x00-\x1f]+"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _ipv4_network() -> str:
    """Its host bits are 0."""
    ways = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        whole, bits = divmod(length, 8)
        last = [f"(?:{'|'.join(map(str, range(0, 256, 256 >> bits)))})"] * (bits > 0)
        ways.append(r"\.".join(([_OCTET] * whole + last + ["0"] * 3)[:4]) + f"/{length}")
    return "|".join(ways)


def _ipv6_network() -> str:
    """Of a whole number of groups."""
    short = (f"{_GROUP}(?::{_GROUP}){{0,{count - 1}}}::/{16 * count}" for count in range(1, 8))
    return "|".join(("::/0", *short, f"{_IPV6}/128"))


WEB_URL = f"https?://{_PLACE}"

FORMATS = {
    # llguidance's own allow the year 0, 29 February in any year, and leap seconds.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_CLOCK})?|{_CLOCK}|{_COUNT}W)",
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    "name-email": f"[a-zA-Z]+(?: [a-zA-Z]+)* <{_EMAIL}>|{_EMAIL}",
    "idn-hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
    **dict.fromkeys(("url", "iri", "multi-host-uri"), _ANY_URL),
    **dict.fromkeys(
        ("uri-reference", "iri-reference", "uri-template"),
        f"{_ANY_URL}|[a-zA-Z0-9._~-]*(?:[/?]{_URL_TEXT})?(?:#{_URL_TEXT})?",
    ),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "relative-json-pointer": "(?:0|[1-9][0-9]*)(?:#|(?:/(?:[^~/]|~[01])*)*)",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    **dict.fromkeys(("path", "file-path", "directory-path"), _PATH),
}

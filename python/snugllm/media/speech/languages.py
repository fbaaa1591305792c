"""The languages that Whisper has tokens for, and the ways in which people name them."""

import re
from collections.abc import Collection

from snugllm.config.spelling import did_you_mean
from snugllm.errors import RequestError

# Each is Whisper's code, its English name, and then other codes and names.
_TABLE = """
af afrikaans; am amharic; ar arabic; as assamese; az azerbaijani; ba bashkir; be belarusian;
bg bulgarian; bn bengali bangla; bo tibetan; br breton; bs bosnian; ca catalan valencian català;
cs czech čeština; cy welsh; da danish dansk; de german deutsch; el greek; en english;
es spanish castilian español; et estonian; eu basque; fa persian farsi; fi finnish suomi;
fo faroese; fr french français; gl galician; gu gujarati; ha hausa; haw hawaiian; he hebrew iw;
hi hindi; hr croatian; ht haitian_creole haitian; hu hungarian magyar; hy armenian;
id indonesian; is icelandic; it italian italiano; ja japanese 日本語; jw javanese jv; ka georgian;
kk kazakh; km khmer; kn kannada; ko korean 한국어; la latin; lb luxembourgish; ln lingala; lo lao;
lt lithuanian; lv latvian; mg malagasy; mi maori; mk macedonian; ml malayalam; mn mongolian;
mr marathi; ms malay; mt maltese; my myanmar burmese; ne nepali; nl dutch flemish nederlands;
nn nynorsk; no norwegian nb bokmål norsk; oc occitan; pa punjabi panjabi; pl polish polski;
ps pashto; pt portuguese português; ro romanian moldovan; ru russian русский; sa sanskrit;
sd sindhi; si sinhala sinhalese; sk slovak; sl slovenian slovene; sn shona; so somali;
sq albanian; sr serbian; su sundanese; sv swedish svenska; sw swahili; ta tamil; te telugu;
tg tajik; th thai; tk turkmen; tl tagalog filipino fil; tr turkish türkçe; tt tatar; uk ukrainian;
ur urdu; uz uzbek; vi vietnamese; yi yiddish; yo yoruba; yue cantonese; zh chinese mandarin cmn 中文
"""
_ROWS = [[word.replace("_", " ") for word in row.split()] for row in _TABLE.split(";")]
_CODES = {word: row[0] for row in _ROWS for word in row}

NAMES = {row[0]: row[1] for row in _ROWS}


def language_code(given: str, known: Collection[str] = NAMES) -> str:
    """From a code (`pt`), a locale (`pt-BR`, `pt_BR.UTF-8`), a name or a token (`<|pt|>`)."""
    text = given[:80].strip(" <|>").lower()
    first = re.split(r"[-_.@ ]", text)[0]
    code = text if text in known else _CODES.get(text) or _CODES.get(first)
    if code is None or code not in known:
        hint = did_you_mean(text, [NAMES.get(each, each) for each in known])
        raise RequestError(
            f"This model does not know the language {given!r:.40}.{hint} "
            f"Give the code, a locale or the name of one of: {', '.join(known)}.",
            "language",
        )
    return code

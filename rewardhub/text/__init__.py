"""Text that any library can encode, its steps, and the step of each token."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def encodable(text: str) -> str:
    """Replace lone surrogates, which protobuf and tokenizers refuse, one for one so that offsets hold."""
    return _SURROGATE.sub("\ufffd", text)

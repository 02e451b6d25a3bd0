"""The library's errors and warnings, reworded for the command line.

The library names its own arguments, between backticks, as in `size=` or `init='runs/a'`. Here they become options.
"""

import ast
import re
import shlex
from collections.abc import Collection

# The extra that installs each optional package.
EXTRAS = {
    "mlxtend": "demo", "lmdb": "lsun", "pyarrow": "parquet",
    "timm": "fid", "transformers": "fid", "huggingface_hub": "fid", "torch_fidelity": "fid",
    "flask": "study", "waitress": "study", "tensorboard": "tensorboard", "onnx": "export", "onnxscript": "export",
}  # fmt: skip

_ARGUMENT = re.compile(r"`(?P<name>[a-z_0-9]+)=(?P<literal>[^`]*)`")
# The arguments whose option is not simply their name with dashes.
_OTHER_SPELLINGS = {
    "`conditional=False`": "--unconditional",
    "`weights='last'`": "--last",
    "`levels=[0]`": "--level 0",
}


def with_options(message: str, options: Collection[str]) -> str:
    """Return the message, with each argument that matches one of the `options` written as it is typed in a shell."""

    def reworded(match: re.Match[str]) -> str:
        written = match[0]
        name, literal = match["name"], match["literal"]
        if written in _OTHER_SPELLINGS:
            return _OTHER_SPELLINGS[written]
        option = "--" + name.replace("_", "-")
        if option not in options:
            return written
        if literal in ("", "True"):
            return option
        try:
            value = ast.literal_eval(literal)
        except (ValueError, SyntaxError):  # A file's name may only look like an argument.
            return written
        values = value if isinstance(value, tuple) else (value,)
        return shlex.join([option, *map(str, values)])

    return _ARGUMENT.sub(reworded, message)

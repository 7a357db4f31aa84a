"""Restates a key and a value that gpuslice does not read as one of its own annotations."""

import re

from gpuslice.objects import names

OPTIONS = (
    "vendor|model|exclude-model|gpu-id|isolation|policy|limiter|container|links"
    "|gang|gang-size|gang-within|gang-near|gang-timeout"
)
_SIZE = "[0-9]+|[0-9]+([.][0-9]+)? ?(M|(?i:[gt]i?b?|mib?|mb))|(100|[0-9]{1,2}([.][0-9]+)?)%"
# The first whose pattern is found in the key gives our annotation, its values and an example.
_SPELLINGS = (
    ("gang.*name", names.GANG, "[a-zA-Z0-9._-]+", "train"),
    ("gang", names.GANG_SIZE, "[0-9]{1,3}", "6"),
    ("num|count|gpus?([.-][a-z]*[0-9].*)?$", names.GPUS, "[0-9]{1,2}", "2"),
    ("core", names.GPUCORES, "([0-9]{1,2}|100)%?", "30"),
    ("fraction|percent|ratio", names.GPUMEM, _SIZE, "50%"),
    ("mem.*limit", names.GPUMEM_LIMIT, _SIZE, "8Gi"),
    ("mem|ram", names.GPUMEM, _SIZE, "4Gi"),
)
_FOR_A_CONTAINER = re.compile(r"gpuslice[.]io/(?:gpumem|gpumem-limit|gpucores|gpus)([.].+)")
_LONGEST = 60


def respelt(key: str, text: str) -> str:
    """Returns the annotation with the user's own value, or with an example if that is unusable."""
    suffix = found[1] if (found := _FOR_A_CONTAINER.fullmatch(key)) else ""
    word = key.removesuffix(suffix).lower().rpartition("/")[2]
    word, text = "percent" if key == "koordinator.sh/gpu" else word, text.strip()
    option = re.search(f"({OPTIONS})$", word)
    if option and option[0] != "gang-size":
        is_plain = re.fullmatch(f"[a-zA-Z0-9 ,./_-]{{1,{_LONGEST}}}", text)
        return names.PREFIX + option[0] + (f': "{text}"' if is_plain else "")
    amount = _in_our_unit(key, word, text) if len(text) <= _LONGEST else ""
    for pattern, right, values, example in _SPELLINGS:
        if re.search(pattern, word):
            if re.fullmatch(values, amount) and not re.match("[0.]+([^0-9.]|$)", amount):
                return f'{right}{suffix}: "{amount}"'
            return f'{right}{suffix}, with a value such as "{example}"'
    return f"{names.GPUMEM}, /gpucores, /gpus or /{OPTIONS.replace('|', ', /')}"


def _in_our_unit(key: str, word: str, text: str) -> str:
    text = text.replace(",", "." if re.match("0,|[0-9]+,[0-9]{1,2}([^0-9]|$)", text) else "")
    if re.fullmatch("0?[.][0-9]{1,12}", text):
        return f"{round(float(text) * 100, 4):g}%"
    if re.fullmatch("1([.]0+)?", text) and word.endswith("fraction"):
        return "100%"
    # The API server rewrites 4000 as 4k.
    if re.fullmatch("[0-9]+[km]", text):
        return text.replace("k", "000").replace("m", "")
    if not re.fullmatch("[0-9]{1,9}", text):
        return text
    if re.search("fraction$|percent|ratio", word):
        return f"{text}%"
    # That plugin counts in GiB, unless it is told to count in MiB.
    if key == "aliyun.com/gpu-mem" and len(text) < 3:
        return f"{text}Gi"
    return str(int(text) * 256) if key == "tencent.com/vcuda-memory" else text

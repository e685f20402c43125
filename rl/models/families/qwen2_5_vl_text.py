"""The text decoder of Qwen2.5-VL."""

from rl.models.families.qwen3_vl_text import Qwen3VlText


class Qwen25VlText(Qwen3VlText):
    """For text it is Qwen2, as its successor is Qwen3."""

    plain_type = "qwen2"

"""For the API reference: shows each docstring's `>>>` example as code rather than as Markdown."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value
            )

"""sentence-transformers."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("sentence-transformers", marker_files=("modules.json",))

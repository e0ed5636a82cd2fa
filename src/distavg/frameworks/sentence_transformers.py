"""sentence-transformers."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("sentence-transformers", manifests=("modules.json",))

"""Ultralytics' YOLO."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("ultralytics", precedence=9, sections=("ema",), scores=("train_metrics.*",))

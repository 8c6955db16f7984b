import os

from django.apps import AppConfig

from stress import mutations


class StressConfig(AppConfig):
    name = "stress"

    def ready(self):
        if kind := os.environ["STRESS_MUTATION"]:
            mutations.KINDS[kind]()

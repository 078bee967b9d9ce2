from django.apps import AppConfig


class HookctlConfig(AppConfig):
    name = "hookctl.django"
    label = "hookctl"
    verbose_name = "Webhooks"

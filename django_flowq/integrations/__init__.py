"""Integrations with Django's Tasks API and with third-party packages. `apps.py` installs them."""

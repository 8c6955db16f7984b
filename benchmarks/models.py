from django.db import models


class Account(models.Model):
    balance = models.BigIntegerField(default=0)

    def __str__(self):
        return str(self.pk)

from django.db import models


class Order(models.Model):
    """Written in the transaction that enqueues, so it shows whether an unacknowledged commit succeeded."""

    id = models.IntegerField(primary_key=True)

    def __str__(self):
        return str(self.id)


class Effect(models.Model):
    """An atomic handler's write. No constraint prevents a duplicate."""

    key = models.TextField()
    name = models.TextField()

    def __str__(self):
        return f"{self.key} {self.name}"

from django.db import models


class Order(models.Model):
    label = models.TextField()
    job = models.ForeignKey("django_flowq.Job", models.SET_NULL, null=True, related_name="+")

    def __str__(self):
        return self.label

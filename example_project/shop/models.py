from django.db import models


class Customer(models.Model):
    email = models.EmailField(unique=True)
    time_zone = models.CharField(max_length=64, default="UTC")
    balance_cents = models.BigIntegerField(default=0)

    def __str__(self):
        return self.email


class Product(models.Model):
    name = models.TextField()
    cents = models.BigIntegerField()

    def __str__(self):
        return self.name


class Order(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    cents = models.BigIntegerField()
    country = models.CharField(max_length=2)
    is_shipped = models.BooleanField(default=False)

    def __str__(self):
        return f"Order {self.pk}"

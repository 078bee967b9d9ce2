from django.conf import settings
from django.db import models, transaction

from hookctl.django import emit


class OutOfStockError(Exception):
    pass


class Item(models.Model):
    name = models.CharField(primary_key=True, max_length=50)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    stock = models.PositiveIntegerField()

    def __str__(self):
        return f"{self.name}, €{self.price} ({self.stock} left)"


class Order(models.Model):
    customer = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    item = models.ForeignKey(Item, models.PROTECT)
    quantity = models.PositiveSmallIntegerField()


def get_account_name(customer):
    """Derive the account name from the customer's id, because a username can be reassigned."""
    return f"customer_{customer.pk}"


@transaction.atomic
def create_order(customer, item, quantity):
    order = Order.objects.create(customer=customer, item=item, quantity=quantity)
    data = {"order": order.pk, "item": item.name, "quantity": quantity, "total": item.price * quantity}
    emit("order.placed", data, account=get_account_name(customer), resource=f"order_{order.pk}")
    if not Item.objects.filter(pk=item.pk, stock__gte=quantity).update(stock=models.F("stock") - quantity):
        raise OutOfStockError  # the event is rolled back with the order
    return order

from django.conf import settings
from django.db import migrations, models


def stock_up(apps, schema_editor):
    items = apps.get_model("orders.Item").objects
    items.create(name="teapot", price="24.90", stock=10)
    items.create(name="cup", price="4.50", stock=40)


class Migration(migrations.Migration):
    initial = True
    dependencies = (migrations.swappable_dependency(settings.AUTH_USER_MODEL),)
    operations = (
        migrations.CreateModel(
            "Item",
            [
                ("name", models.CharField(primary_key=True, max_length=50, serialize=False)),
                ("price", models.DecimalField(max_digits=8, decimal_places=2)),
                ("stock", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("customer", models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)),
                ("item", models.ForeignKey("orders.Item", models.PROTECT)),
                ("quantity", models.PositiveSmallIntegerField()),
            ],
        ),
        migrations.RunPython(stock_up, migrations.RunPython.noop),
    )

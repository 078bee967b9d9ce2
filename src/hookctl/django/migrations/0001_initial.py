from django.db import migrations

from hookctl.django.fields import build_field, build_index

# Listed here, so that a column that is added later needs its own migration, which also updates existing tables.
_COLUMNS = "id event_type aggregate_id payload status created_at processed_at account error event_key traceparent"


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "OutboxEvent",
            [(name, build_field(name)) for name in _COLUMNS.split()],
            {"db_table": "webhook_outbox", "indexes": [build_index("pending"), build_index("queued")]},
        ),
    )

-- The primary keys of `table_layout.sqlite.sql`, changed in place so that the tables keep their grants and triggers.
ALTER TABLE deliveries DROP CONSTRAINT deliveries_pkey;
ALTER TABLE deliveries ADD CONSTRAINT deliveries_pkey PRIMARY KEY USING INDEX deliveries_by_id;
CREATE INDEX deliveries_by_endpoint ON deliveries (endpoint_id, id);

ALTER TABLE attempts DROP COLUMN endpoint_id;
ALTER TABLE attempts ADD PRIMARY KEY (delivery_id, number, worker);

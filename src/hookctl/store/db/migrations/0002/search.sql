-- For finding one endpoint's failures without scanning its successes, which are in neither index.
CREATE INDEX deliveries_lost_by_status ON deliveries (endpoint_id, status, id)
    WHERE status != 'pending' AND status != 'delivered';
CREATE INDEX deliveries_dead ON deliveries (endpoint_id, id)
    WHERE status != 'pending' AND status != 'delivered' AND status != 'cancelled' AND superseded = 0;

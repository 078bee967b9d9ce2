-- An event id below which format 1 may have pruned the account. Later prunes are recorded in `meta`.
ALTER TABLE accounts ADD COLUMN pruned_before TEXT;

"""`task=assorted`: hosts and data that differ as users' do, for a policy that reads them."""

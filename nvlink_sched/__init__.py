"""NVLink-aware GPU scheduling for stock OpenStack Nova."""

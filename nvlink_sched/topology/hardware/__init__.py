"""Facts about GPU and NIC products, from their vendors' documents."""

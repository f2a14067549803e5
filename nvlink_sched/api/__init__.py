"""What runs inside nova-api: the middleware and the extra-spec validators."""

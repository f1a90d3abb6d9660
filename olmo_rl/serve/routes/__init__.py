"""The routes under /api/v1/, by subject. Each class has the handlers, and `routes()` lists them."""

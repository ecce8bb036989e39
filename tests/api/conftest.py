from support.server_fixtures import client, lax_client, start_rigged, toy_server  # noqa: F401

from support.server_fixtures import actor_folder, client, lax_client, start_rigged, toy_server  # noqa: F401

from support.server_fixtures import actor_folder  # noqa: F401

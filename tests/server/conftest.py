from support.browsers import browser, visit  # noqa: F401
from support.server_fixtures import actor, actor_folder, client, lax_client, start_rigged, toy_server  # noqa: F401

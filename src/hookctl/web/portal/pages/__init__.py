"""Page handlers. Each calls the client with the user's role and selects a template; none has business logic."""

from hookctl.web.portal.pages import catalogue, deliveries, endpoint_form, endpoints, operator

ROUTES = [*operator.ROUTES, *endpoint_form.ROUTES, *endpoints.ROUTES, *deliveries.ROUTES, *catalogue.ROUTES]

from django.contrib.auth.views import LoginView
from django.urls import path

from orders import views

urlpatterns = [
    path("", views.show_shop, name="shop"),
    path("webhooks/", views.open_portal, name="portal"),
    path("login/", LoginView.as_view(template_name="login.html"), name="login"),
]

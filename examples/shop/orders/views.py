from django import forms
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from hookctl import Hookctl
from orders.models import Item, OutOfStockError, create_order, get_account_name

hooks = Hookctl()


class OrderForm(forms.Form):
    item = forms.ModelChoiceField(Item.objects)
    quantity = forms.IntegerField(min_value=1, max_value=99, initial=1)


def show_shop(request):
    form = OrderForm(request.POST or None)
    if form.is_valid():
        try:
            create_order(request.user, **form.cleaned_data)
            return redirect("shop")
        except OutOfStockError:
            form.add_error("quantity", "We do not have that many.")
    return render(request, "shop.html", {"form": form})


@require_POST
def open_portal(request):
    """A link works once, so each visit gets its own."""
    link = hooks.portal.link(account=get_account_name(request.user), return_url=request.build_absolute_uri("/"))
    return redirect(link.url)

"""The panel's addresses."""

from django.urls import path

from nvlink_sched.dashboard.admin import cordons, views

urlpatterns = [
    path("", views.Map.as_view(), name="index"),
    path("hosts/", views.Hosts.as_view(), name="hosts"),
    path("hosts/<str:host_id>/", views.Host.as_view(), name="host"),
    path("hosts/<str:host_id>/<str:address>/cordon/", cordons.Dialog.as_view(), name="cordon"),
    path("capacity/", views.Capacity.as_view(), name="capacity"),
    path("findings/", views.Findings.as_view(), name="findings"),
    path("holds/", views.Holds.as_view(), name="holds"),
    path("queue/", views.Projects.as_view(), name="queue"),
    path("queue/<str:project_id>/", views.Jobs.as_view(), name="project_jobs"),
    path("jobs/", views.Jobs.as_view(), name="jobs"),
]

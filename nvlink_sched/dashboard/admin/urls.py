"""The panel's addresses."""

from django.urls import path

from nvlink_sched.dashboard.admin import cordons, shares, views, windows

urlpatterns = [
    path("", views.Map.as_view(), name="index"),
    path("hosts/", views.Hosts.as_view(), name="hosts"),
    path("hosts/<str:host_id>/", views.Host.as_view(), name="host"),
    path("hosts/<str:host_id>/<str:address>/cordon/", cordons.Dialog.as_view(), name="cordon"),
    path("capacity/", views.Capacity.as_view(), name="capacity"),
    path("findings/", views.Findings.as_view(), name="findings"),
    path("holds/", views.Holds.as_view(), name="holds"),
    path("maintenance/", views.Windows.as_view(), name="windows"),
    path("maintenance/new/", windows.Dialog.as_view(), name="new_window"),
    path("timeline/", views.Timeline.as_view(), name="timeline"),
    path("queue/", views.Projects.as_view(), name="queue"),
    path("queue/<str:project_id>/", views.Jobs.as_view(), name="project_jobs"),
    path("jobs/", views.Jobs.as_view(), name="jobs"),
    path("jobs/<uuid:job_id>/", views.Job.as_view(), name="job"),
    path("reservations/", views.Reservations.as_view(), name="reservations"),
    path("shares/", views.Shares.as_view(), name="shares"),
    path("shares/new/", shares.Dialog.as_view(), name="new_share"),
    path("shares/<str:project_id>/edit/", shares.Dialog.as_view(), name="share"),
    path("shares/<str:project_id>/cap/", shares.CapDialog.as_view(), name="cap"),
]

# Servers whose GPUs are each one NVLink group. Only the flavor asks for that.
# The provider reads OS_CLOUD and clouds.yaml, or the OS_* variables.

terraform {
  required_providers {
    openstack = {
      source = "terraform-provider-openstack/openstack"
    }
  }
}

variable "flavor" {
  description = "A GPU flavor, from `openstack nvlink flavor list`."
  type        = string
  default     = "gpu.h100.x2"
}

variable "image" {
  type = string
}

variable "servers" {
  type    = number
  default = 1
}

variable "network" {
  description = "Leave out if the project has only one network."
  type        = string
  default     = null
}

variable "key_pair" {
  type    = string
  default = null
}

variable "hold" {
  description = "The hold of a job that was submitted with --own-servers. A queue-only flavor needs it."
  type        = string
  default     = ""
}

# With a flavor that has nvlink:clique=same, the members of a group share a clique.
resource "openstack_compute_servergroup_v2" "job" {
  name     = "gpu"
  policies = ["soft-affinity"]
}

resource "openstack_compute_instance_v2" "gpu" {
  count       = var.servers
  name        = "gpu-${count.index}"
  flavor_name = var.flavor
  image_name  = var.image
  key_pair    = var.key_pair

  scheduler_hints {
    group = openstack_compute_servergroup_v2.job.id
    # Terraform creates the servers one at a time, so the scheduler is told how many will come.
    additional_properties = { nvlink_job_size = var.servers, nvlink_hold = var.hold }
  }

  dynamic "network" {
    for_each = compact([var.network])
    content {
      name = network.value
    }
  }
}

output "servers" {
  value = openstack_compute_instance_v2.gpu[*].id
}

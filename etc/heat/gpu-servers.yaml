heat_template_version: 2021-04-16

description: >
  Servers whose GPUs are each one NVLink group. Only the flavor asks for that, so any template
  that takes a flavor works the same way.

parameters:
  flavor:
    type: string
    description: A GPU flavor, from `openstack nvlink flavor list`.
    default: gpu.h100.x2
    constraints:
      - custom_constraint: nova.flavor
  image:
    type: string
    constraints:
      - custom_constraint: glance.image
  count:
    type: number
    default: 1
    constraints:
      - range: {min: 1}
  network:
    type: string
    description: Leave empty to let Nova choose the project's network.
    default: ""
  key_name:
    type: string
    default: ""
  hold:
    type: string
    description: The hold of a job that was submitted with --own-servers. A queue-only flavor needs it.
    default: ""

conditions:
  any_network: {equals: [{get_param: network}, ""]}
  no_key: {equals: [{get_param: key_name}, ""]}

resources:
  # With a flavor that has nvlink:clique=same, the members of a group share a clique. Heat
  # creates them one at a time, so nvlink_job_size tells the scheduler how many to make room for.
  group:
    type: OS::Nova::ServerGroup
    properties:
      policies: [soft-affinity]

  servers:
    type: OS::Heat::ResourceGroup
    properties:
      count: {get_param: count}
      resource_def:
        type: OS::Nova::Server
        properties:
          name: {list_join: ["-", [{get_param: "OS::stack_name"}, "%index%"]]}
          flavor: {get_param: flavor}
          image: {get_param: image}
          key_name: {if: [no_key, null, {get_param: key_name}]}
          networks:
            - if: [any_network, {allocate_network: auto}, {network: {get_param: network}}]
          scheduler_hints:
            group: {get_resource: group}
            nvlink_job_size: {get_param: count}
            nvlink_hold: {get_param: hold}
          user_data_format: RAW

outputs:
  servers:
    description: The servers' ids.
    value: {get_attr: [servers, refs]}

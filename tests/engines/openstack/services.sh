#!/usr/bin/env bash
# Debian's OpenStack on loopback, with one worker each and drivers that touch nothing. This runs in its chroot.
#     services.sh prepare     once: settings and databases
#     services.sh start       returns at once; the logs are in /var/log/lab
set -euo pipefail
export HOME=/root PATH=/usr/sbin:/usr/bin LANG=C.UTF-8
keystone=http://127.0.0.1:5000/v3
account="auth_type = password
auth_url = $keystone
username = admin
password = admin
project_name = admin
user_domain_id = default
project_domain_id = default"

background() { "$@" >>"/var/log/lab/$1" 2>&1 </dev/null & }
database() { echo "connection = mysql+pymysql://lab:lab@127.0.0.1/$1"; }

start_database() {
    mkdir -p /run/mysqld /var/log/lab
    chown mysql /run/mysqld
    background mariadbd --user=mysql --skip-name-resolve --innodb-flush-log-at-trx-commit=0
    until mariadb-admin ping &>/dev/null; do sleep 0.2; done
}

# Its settings are those that all have, and the standard input.
configure() {
    mkdir -p "/etc/$1" "/var/lib/$1"
    cat - >"/etc/$1/${2:-$1}.conf" /dev/fd/3 3<<END
[DEFAULT]
transport_url = rabbit://guest:guest@127.0.0.1/
state_path = /var/lib/$1
auth_strategy = keystone
[database]
$(database "$1")
[keystone_authtoken]
$account
interface = public
service_token_roles = admin
[oslo_concurrency]
lock_path = /tmp
END
}

write_drivers() {
    cd /usr/lib/python3/dist-packages
    mkdir -p lab-1.egg-info
    printf '[neutron.ml2.mechanism_drivers]\nlab = lab_ports:Driver\n' >lab-1.egg-info/entry_points.txt
    printf 'Name: lab\nVersion: 1\n' >lab-1.egg-info/PKG-INFO
    cat >lab_ports.py <<END
from neutron_lib.plugins.ml2.api import MechanismDriver

class Driver(MechanismDriver):
    connectivity = "l2"

    def initialize(self):
        pass

    def bind_port(self, context):
        context.set_binding(context.segments_to_bind[0]["id"], "ovs", {}, status="ACTIVE")
END
    cat >lab_volumes.py <<END
import os, time
from cinder.tests.fake_driver import FakeLoggingVolumeDriver

class Driver(FakeLoggingVolumeDriver):
    def clone_image(self, *arguments, **options):
        while os.path.exists("/tmp/slow-volumes"):
            time.sleep(0.1)
        return None, True

    def _update_volume_stats(self):
        self._stats = {"volume_backend_name": "fake", "vendor_name": "lab", "driver_version": "1",
            "storage_protocol": "iSCSI", "total_capacity_gb": 9999, "free_capacity_gb": 9999}
END
}

write_settings() {
    configure keystone <<END
[identity]
password_hash_rounds = 4
[cache]
backend = oslo_cache.dict
END
    configure placement <<END
[placement_database]
$(database placement)
END
    configure glance glance-api <<END
[DEFAULT]
workers = 0
enabled_backends = disk:file
[glance_store]
default_backend = disk
[disk]
filesystem_store_datadir = /var/lib/glance
[paste_deploy]
flavor = keystone
config_file = /usr/share/glance-common/glance-api-paste.ini
END
    configure neutron <<END
[DEFAULT]
api_paste_config = /usr/share/neutron-common/api-paste.ini
core_plugin = ml2
api_workers = 0
rpc_workers = 0
rpc_state_report_workers = 0
dhcp_agent_notification = false
notify_nova_on_port_status_changes = false
notify_nova_on_port_data_changes = false
[ml2]
type_drivers = local
mechanism_drivers = lab
END
    configure cinder <<END
[DEFAULT]
api_paste_config = /usr/share/cinder-common/api-paste.ini
osapi_volume_workers = 1
enabled_backends = fake
verify_glance_signatures = disabled
glance_api_servers = http://127.0.0.1:9292
[fake]
volume_driver = lab_volumes.Driver
target_helper = fake
[nova]
$account
END
    configure nova <<END
[DEFAULT]
my_ip = 127.0.0.1
compute_driver = fake.FakeDriver
enabled_apis = osapi_compute
osapi_compute_workers = 1
block_device_allocate_retries = 20
block_device_allocate_retries_interval = 1
[keystone_authtoken]
token_cache_time = -1
[wsgi]
api_paste_config = /usr/share/nova-common/api-paste.ini
[api_database]
$(database nova_api)
[conductor]
workers = 1
[scheduler]
workers = 1
discover_hosts_in_cells_interval = 2
[vnc]
enabled = false
[placement]
$account
[neutron]
$account
[service_user]
send_service_user_token = true
$account
END
}

prepare() {
    write_drivers
    write_settings
    start_database
    for name in keystone placement glance neutron cinder nova nova_api nova_cell0; do
        mariadb -e "CREATE DATABASE $name CHARACTER SET utf8; GRANT ALL ON $name.* TO lab IDENTIFIED BY 'lab'"
    done
    keystone-manage db_sync
    keystone-manage fernet_setup --keystone-user root --keystone-group root
    keystone-manage bootstrap --bootstrap-password admin --bootstrap-region-id lab --bootstrap-public-url $keystone
    placement-manage db sync
    glance-manage db_sync
    neutron-db-manage --config-file /etc/neutron/neutron.conf upgrade heads
    cinder-manage db sync
    nova-manage api_db sync
    nova-manage cell_v2 map_cell0
    nova-manage cell_v2 create_cell
    nova-manage db sync
    mariadb-admin shutdown
    wait
}

start() {
    start_database
    RABBITMQ_NODENAME=lab@localhost background rabbitmq-server
    background keystone-wsgi-public --host 127.0.0.1 --port 5000
    background placement-api --host 127.0.0.1 --port 8778
    background glance-api
    until (: </dev/tcp/127.0.0.1/5672) 2>/dev/null; do sleep 0.5; done
    background neutron-server --config-file /etc/neutron/neutron.conf
    for program in cinder-{api,scheduler,volume} nova-api; do background "$program"; done
}

# These give up unless the catalogue has Placement.
start_computing() {
    for program in nova-{conductor,scheduler,compute}; do background "$program"; done
}

"$1"

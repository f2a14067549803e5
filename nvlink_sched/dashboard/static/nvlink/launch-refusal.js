// Horizon's launch dialog drops the reason of a refused create, closes, and reports success.
// With this, the dialog stays open and shows Nova's sentence.
(function () {
  'use strict';

  angular
    .module('horizon.nvlink', ['horizon.app.core.openstack-service-api'])
    .decorator('horizon.app.core.openstack-service-api.nova', showRefusals);

  showRefusals.$inject = ['$delegate', '$q', '$timeout', 'horizon.framework.util.http.service'];

  function showRefusals(nova, $q, $timeout, http) {
    nova.createServer = function (server) {
      // Nova answers 403 for quota, which Horizon would call a lack of permissions.
      return http.post('/api/nova/servers/', server, {suppress403Toast: true}).catch(refuse);
    };
    return nova;

    function refuse(response) {
      var isRefusal = response && response.status < 500 && angular.isString(response.data);
      $timeout(scrollToReason);
      return $q.reject(isRefusal
        ? response.data.replace(/ \(HTTP \d+\)/, '')
        : gettext('Unable to create the server.'));
    }

    function scrollToReason() {
      var reason = document.querySelector('.ng-wizard .error-message');
      if (reason) {
        reason.scrollIntoView({block: 'center'});
      }
    }
  }
})();

// Keep a panel's content current. Horizon's own polling makes a call for each row, and neither adds
// a row nor moves one, which a queue needs.
horizon.addInitFunction(function () {
  'use strict';

  var SHORTEST_PAUSE_MS = 2500;
  var LONGEST_PAUSE_MS = 20000;
  // A page that is slow to make is asked for less often, so that open pages stay a small load.
  var PAUSE_PER_CALL = 5;

  var $content = $('.nvlink-content[data-live]');
  var pause = SHORTEST_PAUSE_MS;
  var shown = null;

  // Nothing may move under a user who is about to act on it.
  function isInUse() {
    var selection = window.getSelection();
    return $('.modal:visible').length > 0 ||
      $content.find('.btn-group.open, :checkbox:checked, :input:not(:button):focus').length > 0 ||
      (!selection.isCollapsed && $content.has(selection.anchorNode).length > 0);
  }

  // The markup itself differs in every answer, by its tokens and the ids of its checkboxes.
  function summary($element) {
    var ids = $element.find('[data-object-id]').map(function () { return this.dataset.objectId; });
    return $element.text().replace(/\s+/g, ' ').trim() + ids.get().join();
  }

  function show($answer) {
    var table = $content.find('table.datatable').last()[0];
    var order = table && table.config && table.config.sortList;
    $content.empty().append($answer.contents());
    horizon.tabs.initTabLoad($content);
    if (order && order.length) {
      $content.find('table.datatable').last().trigger('sorton', [order]);
    }
  }

  function poll() {
    if (document.hidden || isInUse()) {
      setTimeout(poll, SHORTEST_PAUSE_MS);
      return;
    }
    var began = Date.now();
    $.ajax({url: window.location.href, dataType: 'html'}).done(function (html) {
      var $answer = $('<div>').append($.parseHTML(html));
      var said = summary($answer);
      if (said !== shown && !isInUse()) {
        shown = said;
        pause = SHORTEST_PAUSE_MS;
        show($answer);
      }
    }).always(function (answer, outcome) {
      if (outcome === 'error' && answer.status === 401) {
        window.location.reload();  // The session is over, and Horizon asks for a new login.
        return;
      }
      setTimeout(poll, Math.max(pause, PAUSE_PER_CALL * (Date.now() - began)));
      pause = Math.min(1.3 * pause, LONGEST_PAUSE_MS);
    });
  }

  if ($content.length) {
    shown = summary($content);
    setTimeout(poll, pause);
  }
});

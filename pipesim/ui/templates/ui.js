{% include "step.js" %}
{% include "draw.js" %}
{% include "controls.js" %}
{% include "form.js" %}
{% include "errands.js" %}
{% include "state.js" %}

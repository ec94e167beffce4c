"""Policy files, and the forecasts of power that they name."""

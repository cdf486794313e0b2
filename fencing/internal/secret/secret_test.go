package secret

import (
	"context"
	"errors"
	"fmt"
	"testing"
)

func TestRedact(t *testing.T) {
	data := Data{"short": "abc", "long": "abcdef", "padded": " pad ", "empty": ""}
	for text, want := range map[string]string{
		"nothing here":   "nothing here",
		"x=abcdef y=abc": "x=[redacted] y=[redacted]",
		"trimmed to pad": "trimmed to [redacted]",
	} {
		if got := data.Redact(text); got != want {
			t.Errorf("Redact(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestRedactErrorKeepsOnlyAHarmlessChain(t *testing.T) {
	data := Data{"password": "abc"}
	if err := data.RedactError(fmt.Errorf("dial: %w", context.Canceled)); !errors.Is(err, context.Canceled) {
		t.Errorf("a harmless error lost its cause: %v", err)
	}
	if err := data.RedactError(fmt.Errorf("outer: %w", errors.New("abc"))); errors.Unwrap(err) != nil || err.Error() != "outer: [redacted]" {
		t.Errorf("got %q, which wraps %v", err, errors.Unwrap(err))
	}
}

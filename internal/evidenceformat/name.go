package evidenceformat

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Shorten fits a name that was made from a node's into an object's.
func Shorten(name string) string {
	const limit = validation.DNS1123SubdomainMaxLength
	if len(name) <= limit {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:limit-17], ".-"), sum[:8])
}

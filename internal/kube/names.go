package kube

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Shorten ends a name that is too long for an object with a hash of it.
func Shorten(name string) string {
	const limit = validation.DNS1123SubdomainMaxLength
	if len(name) <= limit {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:limit-17], ".-"), sum[:8])
}

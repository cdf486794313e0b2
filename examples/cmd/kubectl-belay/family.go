package main

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
)

// nested is a token, and how many of its ancestors come before it.
type nested struct {
	cancellation.Token
	depth int
}

// nest puts each token after its parent, and otherwise keeps their order.
func nest(tokens []cancellation.Token) (ordered []nested) {
	children, unplaced := map[types.UID][]cancellation.Token{}, map[types.UID]bool{}
	for _, token := range tokens {
		children[token.Parent], unplaced[token.Subject.UID] = append(children[token.Parent], token), true
	}
	var place func(cancellation.Token, int)
	place = func(token cancellation.Token, depth int) {
		if uid := token.Subject.UID; unplaced[uid] {
			unplaced[uid], ordered = false, append(ordered, nested{token, depth})
			for _, child := range children[uid] {
				place(child, depth+1)
			}
		}
	}
	for _, token := range tokens {
		if _, listed := unplaced[token.Parent]; !listed {
			place(token, 0)
		}
	}
	// What is left is a cycle, made by hand.
	for _, token := range tokens {
		place(token, 0)
	}
	return ordered
}

// descendants returns the tokens that a cancel of that one reaches.
func descendants(tokens []cancellation.Token, uid types.UID) (below []cancellation.Token) {
	ordered := nest(tokens)
	at := slices.IndexFunc(ordered, func(n nested) bool { return n.Subject.UID == uid })
	for i := at + 1; at >= 0 && i < len(ordered) && ordered[i].depth > ordered[at].depth; i++ {
		below = append(below, ordered[i].Token)
	}
	return below
}

// withFamily returns the tokens that are chosen, with all above and below them.
func withFamily(tokens []cancellation.Token, chosen func(cancellation.Token) bool) []cancellation.Token {
	var line []types.UID
	keep, chosenAt := map[types.UID]bool{}, -1
	for _, n := range nest(tokens) {
		if line = append(line[:n.depth], n.Subject.UID); n.depth <= chosenAt {
			chosenAt = -1
		}
		if chosenAt < 0 && chosen(n.Token) {
			chosenAt = n.depth
		}
		for _, uid := range line {
			keep[uid] = keep[uid] || chosenAt >= 0
		}
	}
	return slices.DeleteFunc(tokens, func(token cancellation.Token) bool { return !keep[token.Subject.UID] })
}
